-- Argo CD's health check for a PulseSubscription or a PulseWorkerPool. See docs/gitops.md.
-- selene: allow(undefined_variable)
local resource = obj
local status = resource.status or {}
if status.observedGeneration ~= resource.metadata.generation then
  return { status = "Progressing", message = "Waiting for the operator" }
end

local conditions = {}
for _, condition in ipairs(status.conditions or {}) do
  conditions[condition.type] = condition
end
local ready = conditions.Ready or { message = "Waiting for the operator" }

if conditions.Stalled and conditions.Stalled.status == "True" then
  return { status = "Degraded", message = conditions.Stalled.message }
end
if ready.reason == "Canary" and status.rollout.reason == "AwaitingPromotion" then
  return { status = "Suspended", message = ready.message }
end
if ready.status ~= "True" then
  return { status = "Progressing", message = ready.message }
end
if resource.spec.paused then
  return { status = "Suspended", message = "spec.paused is set" }
end
return { status = "Healthy", message = status.message or ready.message }
