site_name: MSSM+
site_description: A BIDS-App that maps and detects Alzheimer's disease from cortical contrast, thickness and folding

# So that the pages work when they are opened from disk, where a browser runs no search worker either.
use_directory_urls: false
plugins: []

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
  - How to:
      - usage.md
      - adni.md
      - existing-reconstructions.md
      - participant.md
      - report.md
      - questions.md
      - regions.md
      - saved-models.md
      - python.md
      - containers.md
      - clusters.md
      - platforms.md
      - troubleshooting.md
  - Reference:
      - reference.md
      - api.md
      - estimators.md
      - inputs.md
      - outputs.md
      - quality.md
      - demo.md
      - speed.md
      - checks.md
      - architecture.md
  - Method:
      - method.md
      - maps.md
      - models.md
      - scores.md
      - experiments.md
      - supervertices.md
      - gyrification.md
      - rival-networks.md
