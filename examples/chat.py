"""Chat with a language model: python examples/chat.py FOLDER

docs/generation.md says how to make the folder. An empty line or Ctrl-D ends the chat.
"""

import sys

import graphkiln as gk


def chat(folder: str) -> None:
    generator = gk.Generator(folder)
    messages = []
    while question := input("> "):
        messages.append({"role": "user", "content": question})
        answer = ""
        for token in generator.stream(messages, max_tokens=512, temperature=0.3, top_p=0.9):
            print(token.text, end="", flush=True)
            answer += token.text
        print()
        messages.append({"role": "assistant", "content": answer})


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        chat(sys.argv[1])
    except gk.Error as error:
        sys.exit(str(error))
    except (EOFError, KeyboardInterrupt):
        print()
