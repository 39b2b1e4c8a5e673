"""Reading pickles: as a rule without running their code, by one allow-list."""
