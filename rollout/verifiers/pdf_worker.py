"""A script that prints the text of the PDF on its standard input, within limits of its own."""

import io
import resource
import sys

from pypdf import PdfReader

if __name__ == "__main__":
    cpu_seconds, memory_bytes, characters = map(int, sys.argv[1:])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds))
    resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    for number, page in enumerate(PdfReader(io.BytesIO(sys.stdin.buffer.read())).pages, 1):
        text = f"[page {number}]\n{page.extract_text()}\n"[:characters]
        # Each page is sent at once, so that hitting a limit loses only the later ones.
        sys.stdout.buffer.write(text.encode(errors="replace"))
        sys.stdout.buffer.flush()
        if not (characters := characters - len(text)):
            break
