// Runs Node Pulse for the tests. PULSE_NODE_MODULE names the module; the one argument is a Job.
// It prints a line of JSON for each thing that happens, and closes on SIGTERM.

import process from 'node:process'
import {setTimeout as sleep} from 'node:timers/promises'
import {pathToFileURL} from 'node:url'

/**
 * @typedef {object} Job
 * @property {object} connect
 * @property {string} topic
 * @property {{batchSize?: number}} [subscribe]
 * @property {number} [callMs] How long each call of the handler takes.
 * @property {[number, number]} [publish] Numbers, in bursts of 8 with a quarter at 100 kB.
 * @typedef {{data: {n: number}, attempt: number}} Received
 */

/** @type {Job} */
const job = JSON.parse(process.argv[2] ?? '')
const say = (/** @type {object} */ line) => console.log(JSON.stringify(line))
const onError = (/** @type {Error} */ error) => say({error: String(error)})
const {connect} = await import(pathToFileURL(process.env.PULSE_NODE_MODULE ?? '').href)
const pulse = connect({...job.connect, onError})
await pulse.awaitConnection()
process.on('SIGTERM', () => pulse.close().then(() => process.exit()))

async function receive(/** @type {Received[]} */ events) {
  for (const {data, attempt} of events) say({call: [data.n, attempt]})
  if (job.callMs) await sleep(job.callMs)
}

const {topic, subscribe, publish} = job
if (subscribe?.batchSize) {
  say({subscribed: await pulse.subscribeBatch(topic, receive, subscribe)})
} else if (subscribe) {
  const one = (/** @type {Received} */ event) => receive([event])
  say({subscribed: await pulse.subscribe(topic, one, subscribe)})
} else if (publish) {
  const [first, end] = publish
  for (let n = first; n < end; ) {
    const burst = [sleep(80)]
    for (; n < end && burst.length <= 8; n++) {
      const data = {n, padding: 'x'.repeat(n % 4 ? 0 : 100_000)}
      burst.push(pulse.publish({topic, data}))
    }
    await Promise.all(burst)
  }
  await pulse.close()
} else {
  say({batches: 'subscribeBatch' in pulse})
  await pulse.close()
}
