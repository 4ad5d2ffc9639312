"""Generated vector code on plain memory, and the threads that run it."""
