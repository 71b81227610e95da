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
    """1 if the model's last turn is an answer that ends with the product. Calling the tool earns nothing by itself.

    A turn with a call is no answer. Else the model learns to pass the product to a second call, and never replies.
    """
    scores = []
    for (*_, last), right in zip(completions, product, strict=True):
        is_call = last.get("tool_calls") or "tool_call" in last["content"]
        numbers = re.findall(r"\d+", last["content"].replace(",", ""))
        scores.append(float(not is_call and numbers[-1:] == [str(right)]))
    return scores
