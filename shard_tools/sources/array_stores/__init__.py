"""HDF5 and Zarr, which both hold named arrays with time as their first axis."""
