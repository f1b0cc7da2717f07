"""The names under which things appear in history. Stored runs depend on them."""

RUN = "warmloop.Run"
CONVERSATION = "warmloop.Conversation"
PREFIX = "warmloop.Prefix"

# Activities
PIN = "warmloop.pin"
MODEL = "warmloop.model"
PING = "warmloop.ping"
TOOL = "warmloop.tool"
CONTEXT = "warmloop.context"
ANNOUNCE = "warmloop.approvals"
CHECKPOINT = "warmloop.checkpoint"
RESTORE = "warmloop.restore"
IMPORT = "warmloop.import"
DELETE_CACHE = "warmloop.delete_cache"

# Signals
CHUNK = "chunk"
TEXT = "text"
END = "end"
SETTLE = "settle"

# Updates
TURN = "turn"
RESUME = "resume"
ADOPT = "adopt"
INTERRUPT = "interrupt"
APPROVE = "approve"
DENY = "deny"
ASK = "ask"
RELEASE = "release"

# Queries
PENDING = "pending"

# Failure types that other code acts on
BAD_INPUT = "BadInput"
OVERFLOW = "ContextOverflow"
TOO_LARGE = "TooLargeForInline"
BUDGET_SPENT = "BudgetSpent"
CANCELLED = "Cancelled"
MOVED = "Moved"

AGENT_MEMO = "agent"
