"""Containers of images: folders, archives and parquet. Each yields encoded images and their fields."""
