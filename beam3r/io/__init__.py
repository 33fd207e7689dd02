"""Reading and writing images, plans and dose stacks."""
