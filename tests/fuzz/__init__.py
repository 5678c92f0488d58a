"""Our parsers, fed with anything. scripts/fuzz drives them with atheris, and the suite with seeded damage."""
