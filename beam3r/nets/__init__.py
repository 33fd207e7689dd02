"""The Mamba-3 block, the dose network and weight bundles."""
