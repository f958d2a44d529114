"""What both models need: input checks, formulas, tables, saving and parallel work."""
