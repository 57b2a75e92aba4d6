site_name: compressproj
site_description: Compressed layers for TensorFlow that are really faster and smaller
use_directory_urls: false # The built pages then also open from a folder. Search needs a server.
strict: true

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey }

extra_css: [site.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: { permalink: true, toc_depth: 3 }
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets: { base_path: [!relative $config_dir], check_paths: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., runtime/python]
          options:
            allow_inspection: false # The sources are read and never imported.
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              warn_missing_types: false # Inherited arguments and named tuples' fields have none.
              warn_unknown_params: false # tests/test_reference.py checks the arguments.
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Start here: index.md
  - The core in one page: core.md
  - Tutorials:
      - Shrink an ONNX model: tutorials/shrink.md
      - Compare pruning schedules: tutorials/schedules.md
      - Compress Lingvo models: tutorials/lingvo.md
  - Deciding:
      - What to choose: choosing.md
      - Questions by symptom: questions.md
  - Compressing:
      - Keras: keras.md
      - Lingvo: lingvo.md
      - From Lingvo to Keras: lingvo-to-keras.md
      - From an ONNX file: onnx.md
      - Moving from tfmot: tfmot.md
      - Structures: structures.md
      - Pruning methods: pruning.md
      - Recurrent cells: recurrent.md
      - Shrinking a trained model: shrinking.md
  - Measuring:
      - Experiments: experiments.md
      - Tasks: tasks.md
      - Reports: reports.md
  - Shipping:
      - Saving and exporting: shipping.md
      - The runtime: runtime.md
      - Browsers and Node: javascript.md
      - Attention: attention.md
      - int8: int8.md
  - Figures:
      - Speed and memory: performance.md
      - Quality: results.md
      - Limits: limits.md
  - Reference:
      - Overview: reference/index.md
      - Structures: reference/structures.md
      - Pruning: reference/pruning.md
      - Models and training: reference/models.md
      - Saving and reporting: reference/shipping.md
      - Recurrent layers: reference/layers.md
      - Recurrent cells: reference/cells.md
      - Lingvo: reference/lingvo.md
      - Experiment tasks: reference/experiments.md
      - The runtime in Python: reference/runtime.md
      - The runtime in C: c-api.md
      - Example programs: examples.md
      - Stored formats: formats.md
      - The runtime's model file: model-file.md
  - Developing:
      - Architecture: architecture.md
