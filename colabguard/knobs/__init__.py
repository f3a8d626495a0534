"""Find sizes, plan the next ones and apply them."""
