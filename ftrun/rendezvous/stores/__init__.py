"""Where the plan and the members are kept. contract.py says what each store must do."""
