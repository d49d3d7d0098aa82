"""The seam into torch's stores."""
