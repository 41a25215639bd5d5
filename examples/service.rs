//! A Rust handler to run as a subscription's `workers.image`. The operator tells it what to consume.

use pulse::{HandlerError, Received, worker::WorkerError};

#[derive(serde::Deserialize)]
#[serde(rename_all = "camelCase")]
struct Order {
    order_id: i64,
}

async fn bill(order: Received<Order>) -> Result<(), HandlerError> {
    if order.data.order_id < 0 {
        return Err(HandlerError::reject("no such order"));
    }
    println!("billed order {}", order.data.order_id);
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), WorkerError> {
    pulse::worker::serve(pulse::handler(None, bill)).await
}
