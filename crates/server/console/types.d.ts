// The API's shapes, as far as the console reads them. /v1/openapi.json has them whole.

type Child = Node | string | number | false | null | undefined | Child[];
type Role = "admin" | "approver" | "auditor" | "sensor";
type Point = [number, number];
type Members = Record<string, unknown>;

interface Page {
  element: HTMLElement;
  /** Called with what follows the page's name in the address, at first and whenever that changes. */
  open?: (rest: string[]) => void;
}

interface Passkey {
  id: string;
  name: string;
  origin: string;
}

interface Enrolment {
  publicKey: string;
  kdf: { salt: string; iterations: number } | null;
}

interface Operator {
  did: string;
  name: string;
  roles: Role[];
  addedAt: string;
  enrolment: Enrolment | null;
  passkeys: Passkey[];
}

interface Unconfirmed {
  agentDID: string;
  what: string;
  since: string;
}

interface Stop {
  stopId: string;

  agentDID: string | null;
  reason: string;
  by: string;
  at: string;
}

interface Overview {
  now: string;
  events: number;
  stops: Stop[];
  unlisted: number;
  unconfirmed: Unconfirmed[];

  waiting: number;
  queueRevision: string;
  outage: string | null;
  brokenAt: number | null;
  clockBehind: boolean;
}

interface QueueEntry {
  approvalId: string;
  agentDID: string;
  tool: string;
  gist: string;
  tier: number;
  physical: boolean;
  expiresAt: string;
  votes: number;
  quorum: number;
}

interface AskedFor {
  requestedAction: { toolName: string; parameters: Members; estimatedPhysicalImpact?: Members };
  contextSnapshot?: Members;
}

interface AgentRequest extends AskedFor {
  requestId: string;
  agentDID: string;
  tokenRef: string;
}

interface Gauge {
  value: number | null;
  limit: number | null;
}

interface FenceMap {
  rings: Point[][];
  position: Point | null;
  sensed: boolean;
  heading_rad: number | null;
  radius_m: number;
  targets: Point[];
  path: Point[];
  reach_m: number | null;
}

interface Motion {
  linear: Gauge;
  angular: Gauge;
  force: Gauge;
  nearestHuman: Gauge;
  map: FenceMap | null;
}

interface Briefing {
  approvalId: string;
  request: AgentRequest;
  tier: number;
  reasons: { code: string; tier: number; message: string }[];
  createdAt: string;
  expiresAt: string;
  quorum: number;
  approvers: string[];
  votes: { voter: string; name: string; reason: string | null }[];
  sponsorDID: string | null;
  sponsorName: string | null;
  physical: boolean;
  leasable: boolean;
  grantable: boolean;
  digest: string;
  sequenceNumber: number;
  lineage: string[];
  model: string | null;
  passkey: boolean;
  barred: string | null;
  longestLease_s: number | null;
  motion: Motion | null;
  intent?: { name: string; summary: string; successCriteria: string[]; priority: string; responders?: string[] };
}

interface Tally {
  status: "pending" | "approved" | "denied";
  votes: number;
  quorum: number;
  blocked?: string;
}

interface Review {
  reviewId: string;
  status: "pending" | "rejected" | "accepted";
  server: string;
  createdAt: string;
  agentDID: string | null;
  changes: {
    tool: string;
    tierBefore: number | null;
    tierAfter: number;
    diff: { path: string; before?: unknown; after?: unknown }[];
  }[];
}

interface Question {
  questionId: string;
  agentDID: string;
  capabilityId: string;
  description: string;
  summary: string;
  successCriteria: string[];
  outputFormat: string | null;
  parameters: Members;
  answerers: string[];
  expiresAt: string;
}

/** An event's members depend on its type. */
interface Detail extends Members {
  /** The event that dropped the detail, of which nothing else is left. */
  $pruned?: number;
  requestId?: string;
  approvalId?: string;
  intentId?: string;
  coveredBy?: string;
  tool?: string;
  request?: AskedFor;
  rationale?: { matchedRule: string; message?: string; escalationReason?: string | null };
  /** Of an outcome, the event that decided; of a vote, the choice. */
  decision?: number | string;
  name?: string;
  did?: string;
  by?: string;
  reason?: string | null;
  message?: string;
  effect?: string;
  score?: number;
  until?: string;
  events?: number;
  of?: { server: string };
  capability?: { capability_id: string };
  stop?: Stop;
  fault?: { message: string };
  envelope?: { desired_outcome?: { summary?: string } };
}

interface LedgerEvent {
  sequenceNumber: number;
  timestamp: string;
  eventType: string;
  agentDID: string;
  tokenRef: string;
  tier: number;
  eventHash: string;
  detail: Detail;
}

interface EventPage {
  events: LedgerEvent[];
  next: number | null;
}

interface DecisionTally {
  partial: boolean;
  interval_s: number;
  counts: { at: string; verdict: string; tier: number; count: number }[];
}

interface Score {
  agentDID: string | null;
  model: string | null;
  score: number;
  trustTier: number | null;
  terms: { prompts: number };
}

interface Limits {
  maxLinearVelocity_ms?: number | null;
  maxAngularVelocity_rads?: number | null;
  maxForce_N?: number | null;
  proximityGuard_m?: number | null;
  eStopBinding?: string | null;
  geofence?: { frame?: string; features: unknown[] } | null;
}

interface Token {
  tokenId: string;
  agentDID: string;
  issuedAt: string;
  expiresAt: string;
  tier: number;
  scope: Record<"allowedTools" | "allowedTopics" | "allowedActions" | "deniedPatterns", string[]>;
  physicalConstraints: Limits;
  humanSponsor: { sponsorDID: string | null; escalationContact: string | null };
  modelBinding: { foundationModelId: string | null };
  extensions: { parentTokenId?: string };
}

interface TokenView {
  token: Token;
  status: "active" | "stopped" | "expired" | "revoked";
  uses: number;
}

interface Cover {
  id: string;
  agentDID: string;
  tokenId: string;
  tool: string;
}

interface Covers {
  leases: (Cover & { until: string; limits: Limits[]; approvers: string[] })[];
  grants: (Cover & { terms: { under: string | null; when: string | null }; by: string })[];
}
