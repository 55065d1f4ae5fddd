//! Asking a task that takes its work from a channel.

use tokio::sync::{mpsc, oneshot};

/// Sends the request at once, whether or not its reply is waited for. There is none if the task has ended.
///
/// A message that is sent just as the receiver is dropped stays in the channel for as long as any sender
/// lives. So the end of the task must be watched for, and not only the end of the reply's sender.
pub fn ask<M, T, F: FnOnce(oneshot::Sender<T>) -> M>(
    inbox: &mpsc::UnboundedSender<M>,
    request: F,
) -> impl Future<Output = Option<T>> + use<M, T, F> {
    let (inbox, (reply, mut answer)) = (inbox.clone(), oneshot::channel());
    let _ = inbox.send(request(reply));
    async move {
        tokio::select! {
            answer = &mut answer => answer.ok(),
            () = inbox.closed() => answer.try_recv().ok(),
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_request_that_outlives_its_task_has_no_reply() {
        let (inbox, mut requests) = mpsc::unbounded_channel::<oneshot::Sender<u8>>();
        let mut asking = Box::pin(ask(&inbox, |reply| reply));
        let _stranded = requests.try_recv().unwrap();
        assert_eq!((&mut asking).now_or_never(), None);
        drop(requests);
        assert_eq!(asking.now_or_never(), Some(None));
    }

    #[tokio::test]
    async fn a_tasks_last_reply_is_kept() {
        // `select!` picks at random between the reply and the end.
        for _ in 0..40 {
            let (inbox, mut requests) = mpsc::unbounded_channel::<oneshot::Sender<u8>>();
            let asking = ask(&inbox, |reply| reply);
            requests.try_recv().unwrap().send(7).unwrap();
            drop(requests);
            assert_eq!(asking.await, Some(7));
        }
    }
}
