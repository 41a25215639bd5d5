//! What the operator's workers do about a sink that may be wrong.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use axum::http::StatusCode;
use bson::doc;
use pulse::{
    Listener,
    consumer::{Consumer, ConsumerOptions},
    sink::{HttpSink, SinkOptions},
    store::Control,
};

use crate::support::*;

async fn operators_worker(
    db: &TestDb,
    listener: Listener,
    url: String,
    control: Control,
) -> Consumer {
    db.publisher().await;
    db.store.declare_subscription(&db.key(), &listener.settings).await.unwrap();
    db.store.set_control(&db.key(), &control).await.unwrap();
    let options = ConsumerOptions { tuning: listener.tuning, ..ConsumerOptions::default() };
    let sink = Arc::new(HttpSink::new(&SinkOptions::new(url)).unwrap());
    Consumer::start(db.store.clone(), db.key(), options, Some(sink)).await.unwrap()
}

#[tokio::test]
async fn until_an_untried_sink_takes_an_event_one_failure_is_an_outage() {
    for (listener, refusal) in
        [(quick(), StatusCode::NOT_FOUND), (quick().ordered(true), StatusCode::BAD_REQUEST)]
    {
        let (db, is_mended) = (TestDb::new().await, Arc::new(AtomicBool::new(false)));
        let mended = is_mended.clone();
        let sink = Sink::start(move |request: Request| {
            let accepts = mended.load(Relaxed) && request.n() != 9;
            std::future::ready(if accepts { StatusCode::OK } else { refusal })
        })
        .await;
        let untried = Control { sink_is_untried: true, ..Control::default() };
        let worker = operators_worker(&db, listener, sink.url(), untried).await;
        db.publish(0..1).await;
        // It has four attempts.
        sink.wait_requests(6).await;
        assert_eq!(db.count("deliveries", doc! {"status": "v2-error"}).await, 0);
        assert!(worker.report().outage.is_some());

        is_mended.store(true, Relaxed);
        db.wait_status("v2-success", 1).await;
        db.publish(1..10).await;
        db.wait_status("v2-error", 1).await;
    }
}

#[tokio::test]
async fn a_worker_reports_that_it_cannot_connect_although_there_is_no_event() {
    let (db, socket) = (TestDb::new().await, tokio::net::TcpSocket::new_v4().unwrap());
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let url = format!("http://{}/", socket.local_addr().unwrap());
    let _worker = operators_worker(&db, quick(), url, Control::default()).await;
    let cause = async || {
        let reports = db.store.worker_reports(&db.key()).await.unwrap();
        Some(reports.first()?.unreachable.as_ref().map(|it| it.cause.contains("refused")))
    };
    until_equal("a refused connection", Some(Some(true)), cause).await;
    let sink = Sink::on(socket.listen(8).unwrap(), async |_| StatusCode::OK);
    until_equal("a connection", Some(None), cause).await;
    assert!(sink.requests().is_empty());
}
