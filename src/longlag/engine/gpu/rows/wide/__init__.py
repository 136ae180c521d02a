"""The kernel for cells whose weights one program cannot hold."""
