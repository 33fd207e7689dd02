"""Running a command over many cases: here or on a Dask cluster, skipping what is finished and surviving failures."""
