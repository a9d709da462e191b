"""Python control flow that tests a tensor value or a dynamic size."""
