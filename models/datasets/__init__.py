"""Data for models: batches from arrays and folders, images, downloads and the public data sets."""
