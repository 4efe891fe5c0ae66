"""The contract that every algorithm keeps."""
