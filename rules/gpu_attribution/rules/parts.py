"""What a package of rules may offer. Rules run phase by phase, and reviews in the order in which they are offered."""

from gpu_attribution.engine.correlate.reviews import Review
from gpu_attribution.engine.correlate.rulings import Rule
from gpu_attribution.engine.model.artifacts import ArtifactReader
from gpu_attribution.engine.model.printouts import PrintoutReader

Part = Rule | Review | ArtifactReader | PrintoutReader
