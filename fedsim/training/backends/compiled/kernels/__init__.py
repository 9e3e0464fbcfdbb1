"""The routines that programs call. Shapes are arguments, so all models share them."""
