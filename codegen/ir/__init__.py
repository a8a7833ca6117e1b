"""The kernel IR: sizes, indices, values and programs. Every other stage imports it, and it imports none of them."""
