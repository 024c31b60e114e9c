"""The stated limits, listed in docs/reference.md. Each is checked before the work it bounds."""

SPEC_BYTES = 2 << 20
OPS = 256
NESTING = 8
NAME_LENGTH = 200
SOURCE_NESTING = 32
# The samples of an epoch, or of a stream.
SAMPLES = 1 << 48
# Of a stream's parts and stages, as JSON.
PLAN_BYTES = 1 << 20
# Of a stream, in a job's metrics.
REPORTED_PARTS = 256
# What travels beside a pipeline, and what a worker holds of that for all its jobs.
ATTACHED_BYTES = 1 << 30
ATTACHED_BYTES_PER_WORKER = 4 << 30

WORLD_SIZE = 1 << 16
SHARDS = 1 << 16
EPOCHS = 1 << 62
# Samples in one rank's batch, and in one answer.
BATCH_SIZE = 1 << 20
BATCH_BYTES = 4 << 30
# Of a batch that a sampler chooses. Its request must be within SPEC_BYTES.
LISTED_IDS = 100_000
# Of a batch under a budget, and how often that may change within an epoch.
LEAST_BUDGET, BUDGET = 0.001, 1 << 31
BUDGET_CHANGES = 100
# The tokens of a packed row.
ROW_TOKENS = 1 << 26
STEPS_PER_REQUEST = 256
# Requests in work on one stream.
CREDIT = 16
# Of one batch, each from another worker's cache.
PARTS = 64

# A table, or the documents of Packed, with a larger stated size is read by blocks. Checkpoints
# depend on it.
WHOLE_BYTES = 4 << 30
# Of the blocks that one batch needs.
BLOCK_BYTES = 16 << 30
# Of a text that a tokenizer gives no place to cut.
UNCUT_CHARACTERS = 4 << 20
# Of a chat template: its size, and what it may write and take for one conversation.
TEMPLATE_CHARACTERS = 1 << 20
CONVERSATION_CHARACTERS = 16 << 20
TEMPLATE_SECONDS, TEMPLATE_BYTES = 5, 1 << 30

SAMPLE_BYTES = 1 << 30
# Of an image as stored, and of each image that an op makes.
PIXELS = 1 << 28
SIDE = 1 << 16
# Of one RandomErasing.
ERASED_RECTANGLES = 8
# Of a raster: its channels, and the values in all of them.
CHANNELS = 4096
RASTER_VALUES = 1 << 30
# Of a sound or a video, as its header states them.
SECONDS = 24 * 3600
SAMPLE_RATE = 1 << 20
FRAMES = 1 << 20
FRAME_PIXELS = 1 << 26
# All the names that are found in one class field.
CLASS_NAME_BYTES = 32 << 20

JOBS = 10_000
WORKERS = 10_000
STREAMS_PER_WORKER = 512
STREAMS_PER_JOB = 384
# Of a worker: jobs with a Dataset or a Map, and data sets that are being indexed.
JOBS_WITH_CODE = 128
INDEXERS = 16
MOVES_PER_JOB = 10_000
CRASHING_IDS = 1_000
