"""The backend for TPUs."""
