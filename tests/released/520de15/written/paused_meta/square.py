# microcrew tool, format 1
def square(n: int) -> int:
    """Square a number."""
    return n * n

square(3)
