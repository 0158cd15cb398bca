"""The packages that Ascend programs import.

`foothill.activation` serves them under their public names. Under a second name they would run, and register their
operators, twice.
"""

raise ImportError("import the packages in foothill.dropin by their public names, such as `import torch_npu`")
