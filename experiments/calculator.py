"""The tool and the judge of tools.yaml. See docs/tools.md."""

import re


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: One number.
        b: The other.
    """
    return int(a) * int(b)


def is_right(completions: list[list[dict]], product: list[int], **other_columns: list) -> list[float]:
    """1 if the last number in the model's last turn is the product. Calling the tool earns nothing by itself."""
    numbers = [re.findall(r"\d+", messages[-1]["content"].replace(",", "")) for messages in completions]
    return [float(found[-1:] == [str(right)]) for found, right in zip(numbers, product, strict=True)]
