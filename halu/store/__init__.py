"""The artifact store: everything that runs produce, in a folder or on S3."""
