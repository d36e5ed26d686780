"""Work on other machines: boards over ssh and adb, and Dask."""
