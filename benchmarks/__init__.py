"""Not a namespace package, which any installed package of this name would hide."""
