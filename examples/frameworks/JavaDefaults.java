import com.rabbitmq.client.AMQP;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.ConnectionFactory;
import com.rabbitmq.client.DefaultConsumer;
import com.rabbitmq.client.Envelope;
import java.io.IOException;
import java.util.Map;
import java.util.concurrent.locks.LockSupport;

public class JavaDefaults {
    public static void main(String[] arguments) throws Exception {
        String queue = System.getenv("SACCTL_QUEUE");
        ConnectionFactory factory = new ConnectionFactory();
        factory.setUri(System.getenv("SACCTL_URL"));
        Channel channel = factory.newConnection().createChannel();
        channel.queueDeclare(queue, true, false, false, Map.of("x-single-active-consumer", true));
        channel.basicConsume(queue, new DefaultConsumer(channel) {
            @Override
            public void handleDelivery(
                    String tag, Envelope envelope, AMQP.BasicProperties properties, byte[] body)
                    throws IOException {
                String text = new String(body);
                LockSupport.parkNanos(text.matches(".*\"seq\":\\d*0\\D.*") ? 30_000_000 : 1_000_000);
                System.out.println(text);
                channel.basicAck(envelope.getDeliveryTag(), false);
            }
        });
    }
}
