"""A whole study on a drawn phantom, with nothing to download."""
