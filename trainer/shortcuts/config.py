"""The thresholds of the shortcut search, in one record that each model card stores."""

from pydantic import BaseModel


class SearchConfig(BaseModel, frozen=True):
    """Every threshold that decides a candidate's status, and the budget of encoder passes."""

    # Screening
    min_images_per_value: int = 5
    """A rarer attribute value is merged into the others."""
    min_correlation: float = 0.3
    """With the class. At 0.3, an attribute predicts one of two classes with 65% accuracy."""
    min_continuous_correlation: float = 0.4
    """To try a transform, and so to be mitigated. Natural differences in light reach this."""

    # Detectors
    max_valley_ratio: float = 0.12
    """Of a bimodal score. A Gaussian has 1 or more, and patches of natural scenes 0.15 or more."""
    max_artifact_area: float = 0.3
    """As a fraction of the image. Pasting a larger region would copy the subject too."""
    min_artifact_class_fraction: float = 0.5
    """A moving object that fewer of the classes show may be a part of their subject."""
    min_latent_separation: float = 5
    """In standard deviations. Bisecting a Gaussian gives 2.7, and cutting off a tail 3 to 4.5."""
    min_latent_agreement: float = 0.7
    """The cosine between a latent attribute's directions in different classes."""
    min_latent_association: float = 0.3
    """How well it predicts the class, from 0 for chance to 1."""
    max_latent_overlap: float = 0.75
    """Between the attribute's effect on the embeddings and the class's, as a cosine."""
    min_shared_separation: float = 4.5
    """The separation times `AttributeEvidence.spread`, which is low for a split that only confuses
    similar classes."""
    min_column_agreement: float = 0.5
    """As `min_latent_agreement`, for the values of a column."""
    max_column_overlap: float = 0.4
    """As `max_latent_overlap`, for the values of a column."""
    min_pairwise_accuracy: float = 0.8
    """Two classes share a source or a background unless it tells them apart this well."""
    min_symptom_accuracy: float = 0.7
    """The same for a source without its strongest symptom, and for file properties alone."""
    min_subject_r2: float = 0.75
    """Of the patch classifier that separates subject from background. Scenes have about 0.65."""
    subject_similarity_range: tuple[float, float] = (0.6, 0.8)
    """Between the class effects in subject and background patches. Within this range a background
    is ambiguous, and above it the two are one scene."""

    # Evaluation
    min_score_margin: float = 1 / 3
    """Of an image whose attribute value is confident. The values' centers have a margin of 1."""
    min_conflict_count: int = 5
    """Of confident conflicting images, for real images to test a finding."""
    min_conflict_fraction: float = 0.02
    """The same, as a fraction of the images of each attribute value."""
    min_cosine_similarity: float = 0.65
    """Between a transform's effect on the embeddings and the attribute's, if it reproduces it."""
    min_effect_ratio: float = 0.3
    """Of a transform's effect on the plain probe's scores to that of real conflicts, if those make
    the probe fail. A weaker transform gives counterfactuals that any model passes."""
    min_probe_skill: float = 0.15
    """For the class without the attribute, as a fraction of the range from chance to 100%."""
    min_z_score: float = 2.5
    """The standard errors by which a drop in accuracy, or an AUC, must exceed chance."""
    min_accuracy_drop: float = 0.2
    """Of a plain probe on conflicting images or counterfactuals, if it relies on the attribute."""
    min_continuous_accuracy_drop: float = 0.1
    """The same for mitigating a continuous attribute that a transform reproduces."""
    min_follow_up_accuracy_drop: float = 0.15
    """The same for a topic of the vocabulary, whose noisy values dilute the drop."""
    min_evident_correlation: float = 0.75
    """Any data set has subpopulations with a lower class correlation. Those are mitigated only if a
    transform reproduces them or the plain probe relies on them."""

    # Deduplication and ranking
    max_direct_effect: float = 0.5
    """A candidate is a duplicate if less of its class effect remains given the other findings."""
    min_value_agreement: float = 0.8
    """Between a finding and its duplicate, for it to take the duplicate's name or transform."""
    max_value_combinations: int = 400
    """Of all findings' values together."""

    # Encoder passes
    max_trials_per_detector: int = 3
    """The candidates of one detector whose transforms are tried."""
    max_unlikely_trials: int = 2
    """For a detector's continuous candidates, and for those that may be the subject."""
    trial_pair_count: int = 20
    """The images that one trial transforms."""
    erased_images_per_value: int = 40
    max_pairs_per_finding: int = 160
    max_total_pairs: int = 280
