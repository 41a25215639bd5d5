// Drains a backlog through another durable queue, on a server of its own. The one argument is a Job.
// It prints one line of JSON: events a second, and the server's CPU time for each event.

import {Buffer} from 'node:buffer'
import {execFileSync, spawn} from 'node:child_process'
import {randomBytes} from 'node:crypto'
import {once} from 'node:events'
import fs from 'node:fs'
import {createRequire} from 'node:module'
import {createServer} from 'node:net'
import os from 'node:os'
import path from 'node:path'
import process from 'node:process'
import {setTimeout as sleep} from 'node:timers/promises'

/**
 * @typedef {object} Job
 * @property {'NATS JetStream' | 'graphile-worker' | 'BullMQ'} rival
 * @property {string} bin The folder that `scripts/tools.sh rivals` prints.
 * @property {number} count
 * @property {number} textBytes The length of the random text in each payload.
 * @property {number} calls Calls in flight.
 * @property {string | null} sinkUrl Where the handler posts; without it the handler does nothing.
 */

/**
 * A queue that is full. `drain` ends when every outcome is stored, which is after the last call.
 * @typedef {{pid: number, drain: () => Promise<unknown>}} Queue
 */

const HOST = '127.0.0.1'
const EVENTS_PER_INSERT = 5000
const MICROSECONDS_PER_TICK = 10_000

/** @type {Job} */
const job = JSON.parse(process.argv[2] ?? '')
const installation = fs.realpathSync(path.join(job.bin, '..'))
// It loads a client without its types, so checking this file does not need the clients installed.
const load = createRequire(path.join(installation, 'clients/index.js'))
const folder = fs.mkdtempSync(path.join(os.tmpdir(), 'pulse-rival-'))
const port = await freePort()

process.on('exit', () => fs.rmSync(folder, {recursive: true, force: true, maxRetries: 10}))
for (const signal of ['SIGINT', 'SIGTERM']) process.on(signal, () => process.exit(1))

async function freePort() {
  const listener = createServer().listen(0, HOST)
  await once(listener, 'listening')
  const {port} = /** @type {import('node:net').AddressInfo} */ (listener.address())
  await once(listener.close(), 'close')
  return port
}

/** @param {() => boolean | Promise<boolean>} condition */
async function until(condition) {
  while (!(await condition())) await sleep(5)
}

/**
 * Starts a server that ends with this process, and returns its id once its log says that it is ready.
 * @param {string} program
 * @param {(string | number)[]} args
 * @param {import('node:child_process').SpawnOptions} [options]
 */
async function serve(program, args, options = {}) {
  const logPath = path.join(folder, 'log')
  const log = fs.openSync(logPath, 'a')
  const server = spawn(program, args.map(String), {stdio: ['ignore', log, log], ...options})
  // SIGQUIT makes PostgreSQL end its child processes and free its shared memory.
  const signal = program.endsWith('postgres') ? 'SIGQUIT' : 'SIGKILL'
  process.prependListener('exit', () => server.kill(signal))
  await once(server, 'spawn')
  await until(() => {
    const text = fs.readFileSync(logPath, 'utf8')
    if (server.exitCode !== null || server.signalCode) throw new Error(`${program} ended: ${text}`)
    return /server is ready|ready to accept connections/i.test(text)
  })
  return Number(server.pid)
}

/**
 * The microseconds of CPU time that a process and its children have used.
 * @param {number} pid
 */
function cpuTime(pid) {
  const children = fs.readFileSync(`/proc/${pid}/task/${pid}/children`, 'utf8').split(' ')
  return [pid, ...children.filter(Boolean)]
    .flatMap(id => fs.readFileSync(`/proc/${id}/stat`, 'utf8').split(') ')[1].split(' ').slice(11, 15))
    .reduce((sum, ticks) => sum + Number(ticks) * MICROSECONDS_PER_TICK, 0)
}

/** Yields the payloads, as many at a time as one insert takes. */
function* payloads() {
  for (let first = 0; first < job.count; first += EVENTS_PER_INSERT) {
    yield Array.from({length: Math.min(EVENTS_PER_INSERT, job.count - first)}, (_, index) => ({
      n: first + index,
      key: 0,
      text: randomBytes(job.textBytes).toString('base64url').slice(0, job.textBytes),
    }))
  }
}

/** @param {() => Promise<void>} work */
const inParallel = work => Promise.all(Array.from({length: job.calls}, work))

const pool = job.sinkUrl && new (load('undici').Pool)(job.sinkUrl, {connections: job.calls})

let handled = 0
let lastCallEnded = 0

/** @param {string | Buffer} body */
async function handle(body) {
  if (pool) {
    await new Promise((onResponseEnd, reject) =>
      pool.dispatch(
        {path: '/', method: 'POST', body, headers: ['content-type', 'application/json']},
        {
          onRequestStart() {},
          onResponseStart() {},
          onResponseData() {},
          onResponseEnd,
          onResponseError: (/** @type {unknown} */ _, /** @type {Error} */ error) => reject(error),
        },
      ),
    )
  }
  if (++handled === job.count) lastCallEnded = performance.now()
}

/** @returns {Promise<Queue>} */
async function nats() {
  const pid = await serve(`${job.bin}/nats-server`, ['-js', '-sd', folder, '-a', HOST, '-p', port])
  const {jetstream, jetstreamManager} = load('@nats-io/jetstream')
  const connection = await load('@nats-io/transport-node').connect({servers: `${HOST}:${port}`})
  const manager = await jetstreamManager(connection)
  const stream = jetstream(connection)
  await manager.streams.add({name: 'stream', subjects: ['topic'], storage: 'file'})
  for (const some of payloads()) {
    // The server stores them in order, so the answer to the last one is enough.
    const last = some.pop()
    for (const payload of some) connection.publish('topic', JSON.stringify(payload))
    await stream.publish('topic', JSON.stringify(last))
  }
  const drain = async () => {
    const settings = {durable_name: 'group', ack_policy: 'explicit', max_ack_pending: 4096}
    await manager.consumers.add('stream', settings)
    const consumer = await stream.consumers.get('stream', 'group')
    const messages = (await consumer.consume({max_messages: 1000}))[Symbol.asyncIterator]()
    let taken = 0
    await inParallel(async () => {
      while (taken++ < job.count) {
        const {value} = await messages.next()
        await handle(Buffer.from(value.data))
        value.ack()
      }
    })
    await until(async () => {
      const {ack_floor} = await manager.consumers.info('stream', 'group')
      return ack_floor.stream_seq >= job.count
    })
  }
  return {pid, drain}
}

/**
 * PostgreSQL refuses to run as root, so root runs it as `nobody`. That user may not be able to read
 * root's cache, and gets a clone of the installation. A plain copy would still use the cache's paths.
 */
function postgresAccount() {
  if (process.getuid?.() !== 0) return {bin: job.bin, options: {cwd: folder}}
  const [uid, gid] = ['-u', '-g'].map(flag => Number(execFileSync('id', [flag, 'nobody'])))
  const clone = ['--clone', installation, '--prefix', `${folder}/clone`]
  const cache = ['--offline', '--root-prefix', `${process.env.PULSE_CACHE}/mamba`]
  const env = {...process.env, MAMBA_REGISTER_ENVS: 'false'}
  execFileSync('micromamba', ['create', '--yes', ...clone, ...cache], {env, stdio: 'pipe', encoding: 'utf8'})
  fs.chownSync(folder, uid, gid)
  return {bin: `${folder}/clone/bin`, options: {cwd: folder, uid, gid}}
}

/** @returns {Promise<Queue>} */
async function graphile() {
  const password = randomBytes(16).toString('hex')
  fs.writeFileSync(`${folder}/password`, password)
  const {bin, options} = postgresAccount()
  const login = ['-A', 'scram-sha-256', '-U', 'postgres', '--pwfile', 'password']
  execFileSync(`${bin}/initdb`, [...login, '--no-locale', '-E', 'UTF8', 'data'], {...options, encoding: 'utf8'})
  const settings = ['-c', 'shared_buffers=1GB', '-c', 'unix_socket_directories=']
  const pid = await serve(`${bin}/postgres`, ['-D', 'data', '-h', HOST, '-p', port, ...settings], options)

  const {Logger, makeWorkerUtils, run} = load('graphile-worker')
  const connectionString = `postgres://postgres:${password}@${HOST}:${port}/postgres`
  const common = {connectionString, logger: new Logger(() => () => {})}
  const utils = await makeWorkerUtils(common)
  /** @param {string} text */
  const sql = text =>
    utils.withPgClient((/** @type {{query: (text: string) => unknown}} */ client) => client.query(text))
  await utils.migrate()
  for (const some of payloads()) await utils.addJobs(some.map(payload => ({identifier: 'task', payload})))
  await sql('vacuum analyze')
  const drain = async () => {
    /** @param {unknown} data */
    const task = data => handle(JSON.stringify(data))
    const worker = {localQueue: {size: 1000}, completeJobBatchDelay: 0, failJobBatchDelay: 0}
    await run({...common, concurrency: job.calls, noHandleSignals: true, taskList: {task}, preset: {worker}})
    await until(() => handled >= job.count)
    await until(async () => !(await sql('select 1 from graphile_worker._private_jobs limit 1')).rowCount)
  }
  return {pid, drain}
}

/** @returns {Promise<Queue>} */
async function bullmq() {
  const storage = ['--dir', folder, '--appendonly', 'yes', '--save', '']
  const pid = await serve(`${job.bin}/redis-server`, ['--bind', HOST, '--port', port, ...storage])
  const {Queue, Worker} = load('bullmq')
  const connection = {host: HOST, port}
  const queue = new Queue('queue', {connection})
  const opts = {removeOnComplete: true}
  for (const some of payloads()) await queue.addBulk(some.map(data => ({name: 'task', data, opts})))
  const drain = () => {
    let done = 0
    /** @param {{data: unknown}} taken */
    const task = taken => handle(JSON.stringify(taken.data))
    const worker = new Worker('queue', task, {connection, concurrency: job.calls})
    return new Promise(resolve => worker.on('completed', () => ++done === job.count && resolve(done)))
  }
  return {pid, drain}
}

const {pid, drain} = await {'NATS JetStream': nats, 'graphile-worker': graphile, BullMQ: bullmq}[job.rival]()
const cpuBefore = cpuTime(pid)
const began = performance.now()
await drain()
const rate = (job.count / (lastCallEnded - began)) * 1000
console.log(JSON.stringify({rate, storeMicros: (cpuTime(pid) - cpuBefore) / job.count}))
process.exit(0)
