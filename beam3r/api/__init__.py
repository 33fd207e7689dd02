"""The public API, in SimpleITK images. Import its names from `beam3r`."""
