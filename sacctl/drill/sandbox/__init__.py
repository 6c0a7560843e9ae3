"""`sandbox` and `node`: a throwaway broker."""
