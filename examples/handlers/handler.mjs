// A Pulse handler in Node 26, with the standard library alone.
//
// Usage: node handler.mjs [PORT]

import {createServer} from 'node:http'
import process from 'node:process'
import {json} from 'node:stream/consumers'

// An event can come twice. A real service records the id in the same transaction as its work.
const billed = new Set()

const server = createServer(async (request, response) => {
  try {
    const eventId = decodeURIComponent(String(request.headers['ce-id']))
    const order = /** @type {{orderId?: number} | null} */ (await json(request))
    if (order?.orderId === undefined) {
      // 422 makes a dead letter at once.
      return response.writeHead(422).end('no orderId')
    }
    if (!billed.has(eventId)) {
      billed.add(eventId)
      console.log(`billed order ${order.orderId}`)
    }
    response.writeHead(204).end()
  } catch (error) {
    // 500 is retried, and its body shows in `pulse history`.
    response.writeHead(500).end(String(error))
  }
})

server.listen(Number(process.argv[2] ?? 8000), '127.0.0.1', () => {
  const {port} = /** @type {import('node:net').AddressInfo} */ (server.address())
  console.log(`listening on port ${port}`)
})
