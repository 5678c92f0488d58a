"""The real `decide` among simulated stores, machines and faults. One seed gives one history, exactly."""
