"""What `perf` measures, and the pictures that the command draws.

| module       | job                                                       |
|--------------|-----------------------------------------------------------|
| profile      | times a model and its steps                               |
| page, charts | the HTML report, and the SVG in it                        |
| markup       | elements, within which text from a model can only be text |
| trace        | the timeline for Perfetto                                 |
| graphviz     | the IR as a graph                                         |
"""
