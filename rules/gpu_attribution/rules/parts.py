"""What a package of rules may offer. Rules run phase by phase, and reviews in the order in which they are offered."""

from gpu_attribution.engine.model.artifacts import ArtifactReader
from gpu_attribution.engine.model.printouts import PrintoutReader
from gpu_attribution.engine.reviews import Review
from gpu_attribution.engine.rulings import Rule

Part = Rule | Review | ArtifactReader | PrintoutReader
