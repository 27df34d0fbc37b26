import re


def python_blocks(page):
    """A page's Python examples, but for those marked as needing something that tests cannot have."""
    blocks = re.findall(r"(<!-- needs: [^>]*-->\s*)?^```python\n(.*?)^```", page.read_text(), re.S | re.M)
    return [code for needs, code in blocks if not needs]
