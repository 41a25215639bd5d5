// Runs Node Pulse for the benchmark. PULSE_NODE_MODULE names the module; the one argument is a Job.

import {Agent, request} from 'node:http'
import process from 'node:process'
import {pathToFileURL} from 'node:url'

/**
 * @typedef {object} Job
 * @property {string} topic
 * @property {string[]} [topics] To subscribe to, in place of `topic`.
 * @property {number} replicas Clients in this process.
 * @property {object} connect Options of each client.
 * @property {string} [sinkUrl] Where the handler posts; without it the handler does nothing.
 * @property {number} [batchSize]
 * @property {number} [count] Printed once so many events are handled.
 * @property {{tasks: number, count: number, data: unknown}} [publish] Prints the seconds taken.
 */

/** @type {Job} */
const job = JSON.parse(process.argv[2] ?? '')
const {connect} = await import(pathToFileURL(process.env.PULSE_NODE_MODULE ?? '').href)
const clients = Array.from({length: job.replicas}, () => connect(job.connect))
await Promise.all(clients.map(client => client.awaitConnection()))

const agent = new Agent({keepAlive: true})
let handled = 0

/** @param {number} events */
function countHandled(events) {
  handled += events
  if (handled === job.count) process.stdout.write(`${handled}\n`)
}

/**
 * @param {{id: string, data: unknown}} event
 * @returns {Promise<void> | void}
 */
function handle(event) {
  const url = job.sinkUrl
  if (!url) return countHandled(1)
  return new Promise((resolve, reject) => {
    const headers = {'content-type': 'application/json', 'ce-id': event.id}
    request(url, {method: 'POST', agent, headers}, answer => answer.resume().on('end', resolve))
      .on('error', reject)
      .end(JSON.stringify(event.data))
  })
}

if (job.publish) {
  const {tasks, count, data} = job.publish
  const began = performance.now()
  const task = async () => {
    for (let sent = 0; sent < count / tasks; sent++) {
      await clients[0].publish({topic: job.topic, data})
    }
  }
  await Promise.all(Array.from({length: tasks}, task))
  console.log((performance.now() - began) / 1000)
  await clients[0].close()
} else {
  const options = {offsetReset: 'earliest'}
  const {topics = [job.topic], batchSize} = job
  /** @param {unknown[]} events */
  const handleBatch = events => countHandled(events.length)
  await Promise.all(
    clients.flatMap(client =>
      topics.map(topic =>
        batchSize
          ? client.subscribeBatch(topic, handleBatch, {...options, batchSize})
          : client.subscribe(topic, handle, options),
      ),
    ),
  )
}
