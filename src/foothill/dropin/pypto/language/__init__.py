"""What a kernel's body calls. It is traced to the tile IR: each tensor is memory, and each operation a store."""
