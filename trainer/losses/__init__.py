"""One loss a file. All take and give float32."""
