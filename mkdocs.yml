site_name: MSSM+
site_description: A BIDS-App that maps and detects Alzheimer's disease from cortical contrast, thickness and folding

theme:
  name: material
  font: false # nothing is loaded from other sites
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - admonition
  - pymdownx.superfences
  - toc: { permalink: true }

validation:
  omitted_files: warn
  anchors: warn

nav:
  - Start:
      - index.md
      - install.md
      - tutorial.md
  - Use:
      - usage.md
      - inputs.md
      - participant.md
      - quality.md
      - outputs.md
      - report.md
      - saved-models.md
      - questions.md
      - python.md
      - troubleshooting.md
  - Deploy:
      - containers.md
      - clusters.md
      - platforms.md
  - Method:
      - method.md
      - gyrification.md
      - supervertices.md
      - maps.md
      - models.md
      - rival-networks.md
      - experiments.md
  - Reference:
      - reference.md
      - speed.md
      - checks.md
      - architecture.md
