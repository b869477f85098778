"""Object stores and web servers, by URL."""
