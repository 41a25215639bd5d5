openapi: 3.1.0
info:
  title: Pulse gateway
  version: "1"
  description: Publishes events. A success is answered only after a majority of MongoDB's members has them.
  license: {name: Apache-2.0, identifier: Apache-2.0}
security:
  - token: []
paths:
  /v1/topics/{topic}/events:
    post:
      operationId: publish
      summary: Publish one event, or a batch of up to 1,000 in order
      description: >-
        Each request header `Pulse-Header-NAME` becomes the events' header `name`, percent-decoded.
        With `ce-specversion`, an `application/json` request is a CloudEvent in binary mode.
      parameters:
        - name: topic
          in: path
          required: true
          schema: {type: string, minLength: 1, maxLength: 1024}
        - name: Idempotency-Key
          in: header
          description: A repeat by the same client to the same topic stores nothing new, for as long as the events are kept.
          schema: {type: string, minLength: 1}
        - name: traceparent
          in: header
          description: W3C trace context, passed on to sinks with `tracestate`.
          schema: {type: string}
      requestBody:
        required: true
        content:
          application/json:
            schema: {description: "One event's data: any JSON value, at most 98 levels deep."}
            example: {orderId: 7}
          application/jsonl:
            schema: {type: string, description: One event's data a line. Also as application/x-ndjson.}
          application/cloudevents+json:
            schema: {$ref: "#/components/schemas/CloudEvent"}
          application/cloudevents-batch+json:
            schema:
              type: array
              maxItems: 1000
              items: {$ref: "#/components/schemas/CloudEvent"}
      responses:
        "200": {description: Every event had been stored before., content: {application/json: {schema: {$ref: "#/components/schemas/Receipt"}}}}
        "201": {description: Stored., content: {application/json: {schema: {$ref: "#/components/schemas/Receipt"}}}}
        "400": {$ref: "#/components/responses/Problem", description: "Malformed, or nested too deeply. Nothing was stored."}
        "401": {$ref: "#/components/responses/Problem", description: "No token, or an unknown one."}
        "403": {$ref: "#/components/responses/Problem", description: The token may not publish to this topic.}
        "408": {$ref: "#/components/responses/Problem", description: The body took more than 10 s.}
        "413": {$ref: "#/components/responses/Problem", description: Too many bytes or events. Nothing was stored.}
        "415": {$ref: "#/components/responses/Problem", description: The data is not JSON.}
        "422": {$ref: "#/components/responses/Problem", description: A key came before with other data.}
        "429": {$ref: "#/components/responses/Problem", description: Too much is in flight. Nothing was stored.}
        "500": {$ref: "#/components/responses/Problem", description: "The server does not stamp `sequence` as MongoDB does. Nothing was stored, and repeating will not help."}
        "503": {$ref: "#/components/responses/Problem", description: The write was not confirmed and may yet be stored. Repeat it with the same key.}
components:
  securitySchemes:
    token: {type: http, scheme: bearer}
  responses:
    Problem:
      description: An RFC 9457 problem.
      content:
        application/problem+json:
          schema:
            type: object
            required: [status, title, detail]
            properties:
              status: {type: integer}
              title: {type: string}
              detail: {type: string}
  schemas:
    Receipt:
      type: object
      required: [ids, repeated]
      properties:
        ids: {type: array, items: {type: string}, description: "The events' ids, in order."}
        repeated: {type: integer, description: How many had been stored before.}
    CloudEvent:
      type: object
      description: Its `source` and `id` are its idempotency key. Its other attributes become headers.
      required: [specversion, id, source, type]
      properties:
        specversion: {const: "1.0"}
        id: {type: string, minLength: 1}
        source: {type: string, minLength: 1}
        type: {type: string, minLength: 1}
        datacontenttype: {type: string, examples: [application/json]}
        data: {}
