site_name: lamella
site_description: Keras-style layers and models on a compiled tensor engine
site_dir: build/site
use_directory_urls: false  # so that the pages also open from a folder
hooks: [docs/generate.py]
exclude_docs: "*.py*"
watch: [README.md, examples]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # web fonts come from another host
  favicon: logo.svg
  logo: logo.svg
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: teal, accent: deep orange}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: teal, accent: deep orange}
extra_css: [style.css]

markdown_extensions:
  - attr_list
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  - toc: {permalink: true}

# docs/generate.py makes index.md from the README, and adds the examples and the reference.
nav:
  - Start:
      - Overview: index.md
      - getting-started.md
      - keras.md
      - speed.md
  - Training:
      - Models:
          - models.md
          - custom.md
          - callbacks.md
          - kalman.md
      - Data:
          - Arrays and batches: data.md
          - datasets.md
          - Preprocessing: preprocessing.md
      - Files:
          - Saving and loading: files.md
          - keras-files.md
      - Hardware:
          - gpu.md
          - precision.md
          - distribution.md
      - Other tools:
          - export.md
          - scikit-learn.md
          - plots.md
  - Layers:
      - Everyday:
          - Convolution and pooling: convolution.md
          - recurrent.md
          - Attention and merging: layers.md
      - Research:
          - Index: systems.md
          - Headline layers: headline-layers.md
          - research-layers.md
          - sparse.md
          - signals.md
  - Engine:
      - Tensors and gradients: engine.md
      - control-flow.md
      - utilities.md
      - Inside:
          - tour.md
          - architecture.md
